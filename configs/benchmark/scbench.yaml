_target_: kvcomp.evaluation.benchmarks.scbench.SCBench
path: microsoft/SCBench  # a data set on the hub, a folder or a file
revision: null
tasks: null  # all
max_new_tokens: null  # each task's official budget
max_prompt_tokens: 131072
prompts: null  # a file of templates, for rows that carry no prompt
mode: multi_turn  # or multi_request
stop_strings: null  # an answer ends before the first of these
