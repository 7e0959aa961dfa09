"""Next-word prediction without TensorFlow: words, the bigram baseline and suggestions."""

from .bigram import bigram_accuracy
from .suggestions import VOCABULARY_FILE, Keyboard
from .vocabulary import Vocabulary
from .words import split_last_word
