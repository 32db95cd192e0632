"""The training session, and the forward and backward passes of its step."""
