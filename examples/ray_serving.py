"""A model behind Ray Serve, on port 8000: python examples/ray_serving.py MODEL [HOSTS]"""

import sys

from ray import serve

from tpurec.serving.on_ray import application

hosts = int(sys.argv[2]) if sys.argv[2:] else 1
# On TPU hosts with four chips, add: actor_options={"resources": {"TPU": 4}}
serve.run(application(sys.argv[1], replicas=hosts), blocking=True)
