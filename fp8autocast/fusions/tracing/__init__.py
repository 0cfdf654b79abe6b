"""Learns what a module's forward does without letting it do anything.

The forward's code runs with a stand-in for every outside value: its arguments, its module, its globals and closures.
Reads are answered from the real objects and noted as guards. Everything else is noted as a step, and not carried out.

A stand-in cannot intercept `is`. So None, bools and types are passed as themselves, an object has one stand-in, a
forward that is given an unknown object is not replaced, and an `is` beside a computed value ends the proof.

tracer.py simplifies the steps, to prove a formula. transcriber.py keeps them as they are, to run them again.
"""
