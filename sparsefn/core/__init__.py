"""The protocol: links, chains, and the phases of a step."""
