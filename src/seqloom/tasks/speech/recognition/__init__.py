"""What the tasks that turn recordings into text share: corpora, features, scores and verbs."""
