_target_: kvcomp.evaluation.benchmarks.loogle.Loogle
path: simonjegou/loogle  # a data set on the hub, a folder or a file
revision: null
tasks: null  # all
max_new_tokens: null  # each task's official budget
max_prompt_tokens: null  # what the model's limit leaves
prompts: null  # a file of templates, for rows that carry no prompt
metric: null  # rouge_l, and exact_match for the cloze task
stop_strings: null  # an answer ends before the first of these
