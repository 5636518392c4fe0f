from jitcore.search import Trial as Trial
from jitcore.support.progress import Progress as Progress
from jitcore.support.progress import no_progress as no_progress
