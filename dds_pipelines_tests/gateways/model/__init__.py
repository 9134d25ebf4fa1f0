"""The parts of the gateways' model test. None of them shares logic with the product."""
