"""Next-word prediction without TensorFlow: words, the bigram baseline and suggestions."""

from .bigram import bigram_accuracy
from .suggestions import VOCABULARY_FILE, Keyboard, split_last_word
from .vocabulary import Vocabulary

__all__ = ["VOCABULARY_FILE", "Keyboard", "Vocabulary", "bigram_accuracy", "split_last_word"]
