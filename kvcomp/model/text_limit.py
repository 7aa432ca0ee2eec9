"""The most text that is tokenised at once."""

# A tokenizer takes about 250 bytes for each character, so this many take 4 GB.
MAX_CHARACTERS = 2**24


def check_characters(name: str, count: int) -> None:
    if count > MAX_CHARACTERS:
        raise ValueError(
            f"{name} has {count:,} characters, and kvcomp's limit is {MAX_CHARACTERS:,}. "
            "Shorten it, or split it into several."
        )
