"""What the tests ask. With the tiny tokenizer, each character is a token."""

STORY = "The ferry leaves at 7:40 from pier 3, and the gulls follow it to the island."
QUESTIONS = ["Which pier?", "Who follows the ferry?"]
PROMPT = f"{STORY}\nQuestion: {QUESTIONS[0]}\nAnswer:"
