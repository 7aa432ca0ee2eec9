# A file in SQuAD's layout, such as the official dev-v1.1.json, cut into sections of its articles.
defaults:
  - file
  - _self_
section_words: 650  # unless whole_articles is true
metric: contains
max_new_tokens: 24
