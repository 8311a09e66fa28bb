"""`tilewright serve`: OpenAI's API over HTTP. Importing any of it needs the `serve` extra."""
