"""Sensor-independent training data: a few real cubes, augmented with synthetic scenes and photographs."""
