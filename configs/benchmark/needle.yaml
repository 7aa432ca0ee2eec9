_target_: kvcomp.evaluation.benchmarks.needle.Needle
lengths: [512, 1024]  # tokens: the whole prompt and its answer
depths: [0.1, 0.3, 0.5, 0.7, 0.9]  # 0 is the start of the text, 1 its end
repeats: 2  # samples for each length and depth
stop_strings: null  # an answer ends before the first of these
