_target_: kvcomp.evaluation.benchmarks.perplexity.Perplexity
path: ???  # a text file, a folder, a pattern such as books/*.txt, or a table with a text column
columns:  # the table's names, where they differ from these
  text: null
  id: null
context_tokens: null  # 2048, or what the model's limit leaves; when streamed, the model's limit
continuation_tokens: null  # 256; these are scored after the compressed context
streamed_chunk_size: null  # score the context itself, and run the press after each such chunk
join_texts: false  # true reads all rows or documents as one text
encoding: null  # UTF-8 or UTF-16; name any other, such as cp1252
quotes: true  # false: in a CSV or TSV, a quote mark is plain text; always: no row is doubted
sheet: null  # of an xlsx file in which several sheets hold rows
