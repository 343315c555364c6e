"""`graphc bench`: verifies contenders, times them side by side, and reports.

A *contender* is one thing to time: a spec on a target and a device, or a frozen graph. A *race* times several. They
take *turns*, and in each turn every contender runs one *block* of calls. `--rounds` is the number of turns.
"""
