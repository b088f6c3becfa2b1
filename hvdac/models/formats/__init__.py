"""The files in which each family of codecs is shipped. DAC's are in `models.dac`."""
