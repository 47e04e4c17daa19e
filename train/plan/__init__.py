"""Chooses everything that is `auto` in `parallel`: a cost model ranks layouts, and the compiler confirms the fit."""
