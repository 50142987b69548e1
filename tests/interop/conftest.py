import sys

# accelerate imports DeepSpeed whenever it is installed, which is slow and patches torch. This hides
# it from the test process. The tests that need it run in processes of their own.
sys.modules.setdefault("deepspeed", None)
