extends: imagenette-64
model: net.py
epochs: 10
optimizer: {lr: 0.1}
