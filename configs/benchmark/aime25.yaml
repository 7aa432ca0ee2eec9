_target_: kvcomp.evaluation.benchmarks.maths.Aime25
path: math-ai/aime25  # a data set on the hub, a folder or a file
revision: null
max_new_tokens: null  # 32000, or what the model's limit leaves
prompts: null  # a file with a template, for rows that carry no prompt
temperature: 0.0  # greedy; reasoning models usually take 0.6
top_p: 0.95
top_k: null  # no limit
min_p: null
repeats: 1  # sampled answers to each problem
stop_strings: null  # an answer ends before the first of these
