_target_: kvcomp.evaluation.benchmarks.ruler.Ruler
path: simonjegou/ruler  # a data set on the hub, a folder or a file
revision: null
tasks: null  # all
max_new_tokens: null  # each task's official budget
length: 4096  # or 8192, 16384: a part of the hub's copy, in Llama 3.1's tokens
stop_strings: null  # an answer ends before the first of these
