"""From a model to a plan: runs the front end, the passes and the code generators, and gathers what they give."""
