"""`kvcomp-serve`: one model under one press, for clients that speak OpenAI's protocol."""
