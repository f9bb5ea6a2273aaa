# An image with the requirements in place, so that trials start without downloading them.
# Build it with `docker build -t YOUR_REGISTRY/determined-llm .`
# If you change the base, pin its torch and torchvision in requirements.txt, or pip replaces them.
FROM pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime

# The image uses Ubuntu's system Python, where pip refuses to install without this.
ENV PIP_BREAK_SYSTEM_PACKAGES=1

COPY requirements.txt /tmp/requirements.txt
RUN python3 -m pip install --no-cache-dir -r /tmp/requirements.txt

# vLLM needs other versions than Determined does, so it gets an environment of its own. For
# `engine.name: vllm`, build with `--build-arg VLLM=0.36.0`.
ARG VLLM=""
RUN if [ -n "$VLLM" ]; then \
      python3 -m pip install --no-cache-dir uv \
      && python3 -m uv venv /opt/vllm \
      && python3 -m uv pip install --no-cache --python /opt/vllm/bin/python "vllm==$VLLM" \
      && ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm; \
    fi
