_target_: kvcomp.evaluation.benchmarks.longmemeval.LongMemEval
path: xiaowu0162/longmemeval-cleaned  # a data set on the hub, a folder or a file
file: longmemeval_s_cleaned.json  # or longmemeval_oracle.json, or longmemeval_m_cleaned.json
revision: null
tasks: null  # all but single-session-preference and abstention, which need a judge
metric: null  # f1; or contains
max_new_tokens: null  # 128
max_prompt_tokens: null  # what the model's limit leaves
stop_strings: null  # an answer ends before the first of these
