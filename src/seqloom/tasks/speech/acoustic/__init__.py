"""The acoustic model of a hybrid recogniser: it classifies frames, and Kaldi decodes its output."""
