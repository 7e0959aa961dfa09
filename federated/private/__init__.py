"""Updates as integer vectors, which can be masked, encrypted or noised before they are added."""
