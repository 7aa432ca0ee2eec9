"""`KVPressPipeline`, its compressed contexts and its conversations."""
