"""Constants of the numerical method, which all backends share."""
