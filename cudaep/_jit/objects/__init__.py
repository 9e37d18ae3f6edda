"""What a traced variable can hold besides a tensor or a constant: arrays, lists, dicts and unions."""
