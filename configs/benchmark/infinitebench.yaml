_target_: kvcomp.evaluation.benchmarks.infinitebench.InfiniteBench
path: MaxJeblick/InfiniteBench  # a data set on the hub, a folder or a file
revision: null
tasks: null  # all
max_new_tokens: null  # each task's official budget
max_prompt_tokens: 128000
prompts: null  # a file of templates, for rows that carry no prompt
stop_strings: null  # an answer ends before the first of these
