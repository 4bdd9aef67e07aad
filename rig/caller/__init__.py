"""The simulated caller: what it says, how it sounds and when it speaks."""
