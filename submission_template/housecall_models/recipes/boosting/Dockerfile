ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

# Runs have no network access, so install all packages here. Copy the code afterwards, so that
# rebuilds reuse this layer.
COPY requirements.txt /app/requirements.txt
RUN pip install --no-cache-dir -r /app/requirements.txt

# LightGBM needs an OpenMP runtime. The base image has none, so link the one in scikit-learn's
# wheel.
RUN ln -sf /usr/local/lib/python3*/site-packages/scikit_learn.libs/libgomp* /usr/lib/libgomp.so.1

# requirements.txt and booster.txt list everything that training needs. Without --no-deps, CatBoost
# would also install its plotting libraries.
COPY booster.txt /app/booster.txt
RUN pip install --no-cache-dir --no-deps -r /app/booster.txt

COPY . /app
WORKDIR /app
