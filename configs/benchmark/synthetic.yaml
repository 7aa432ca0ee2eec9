# Generated in RULER's style, in other words: its scores are not comparable with published RULER.
_target_: kvcomp.evaluation.benchmarks.synthetic.Synthetic
tasks: null  # all 13
lengths: [4096]  # tokens: the whole prompt and its answer
repeats: 20  # samples for each task and length
stop_strings: null  # an answer ends before the first of these
