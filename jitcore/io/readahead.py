from jitcore.io.weights import ReadAhead as ReadAhead
