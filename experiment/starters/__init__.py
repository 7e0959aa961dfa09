"""The starter tasks that `fedling init` writes."""
