extends: imagenette-64
model: net.py
holdout: 0.2
epochs: 10
optimizer: {lr: 0.1}
