from jitcore.io.background import Writeback as Writeback
