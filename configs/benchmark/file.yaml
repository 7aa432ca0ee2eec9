_target_: kvcomp.evaluation.benchmarks.file.File
path: ???  # JSONL, JSON, CSV, TSV, Parquet, SQuAD or plain text
columns:  # the file's names, where they differ from these
  context: null
  question: null
  answer: null
  answer_prefix: null
  task: null
  max_new_tokens: null
  id: null
encoding: null  # UTF-8 or UTF-16; name any other, such as cp1252
quotes: true  # false: in a CSV or TSV, a quote mark is plain text
question: null  # for rows that have none
tasks: null  # all
metric: f1  # or exact_match, contains, squad_f1
max_new_tokens: 50  # for rows that have none
use_chat_template: true
truncation: null  # middle or end; null refuses a context that is too long
max_prompt_tokens: null  # what the model's limit leaves
whole_articles: false  # SQuAD: the context is the article, not the paragraph
stop_strings: null  # an answer ends before the first of these
