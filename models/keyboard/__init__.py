"""Next-word prediction without TensorFlow: words, vocabulary, the bigram baseline and suggestions."""
