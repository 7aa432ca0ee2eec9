_target_: kvcomp.evaluation.benchmarks.longbench.LongBenchE
path: Xnhyacinth/LongBench  # a data set on the hub, a folder or a file
revision: null
tasks: null  # all
max_new_tokens: null  # each task's official budget
max_prompt_tokens: null  # what the model's limit leaves
prompts: null  # a file of templates, for rows that carry no prompt
metric: null  # for the code tasks: difflib (the default) or indel
stop_strings: null  # an answer ends before the first of these
