workspace(name = "hvp_tf")
