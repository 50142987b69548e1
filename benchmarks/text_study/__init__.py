"""AdamW against LARCAdamW and LAMB on three small language models."""
