"""From a graph to its frontier: model, simulation, moves, search, frontier."""
