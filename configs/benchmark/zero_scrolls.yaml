_target_: kvcomp.evaluation.benchmarks.zero_scrolls.ZeroScrolls
path: tau/zero_scrolls  # a data set on the hub, a folder or a file
revision: null
tasks: null  # all
max_new_tokens: null  # each task's usual budget
max_prompt_tokens: null  # what the model's limit leaves
stop_strings: null  # an answer ends before the first of these
