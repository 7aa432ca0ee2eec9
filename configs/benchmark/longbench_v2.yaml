_target_: kvcomp.evaluation.benchmarks.longbench.LongBenchV2
path: simonjegou/LongBench-v2  # a data set on the hub, a folder or a file
revision: null
max_new_tokens: null  # 128
max_prompt_tokens: 120000
prompts: null  # a file of templates, for rows that carry no prompt
stop_strings: null  # an answer ends before the first of these
