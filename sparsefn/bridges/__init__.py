"""The same pure links, driven by ordinary loops: torch.optim, Hugging Face's Trainer and Lightning."""
