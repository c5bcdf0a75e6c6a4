# AlexNet (Krizhevsky 2014), with torchvision's shapes, initialisation and tensor names.
- &conv {type: convolutional, name: features.0, filters: 64, size: 11, stride: 4, padding: 2, activation: relu,
         weight_init: {name: uniform}, bias_init: {name: uniform}}
- {type: maxpool, size: 3, stride: 2}
- {<<: *conv, name: features.3, filters: 192, size: 5, stride: 1, padding: 2}
- {type: maxpool, size: 3, stride: 2}
- {<<: *conv, name: features.6, filters: 384, size: 3, stride: 1, padding: 1}
- {<<: *conv, name: features.8, filters: 256, size: 3, stride: 1, padding: 1}
- {<<: *conv, name: features.10, filters: 256, size: 3, stride: 1, padding: 1}
- {type: maxpool, size: 3, stride: 2}
- {type: avgpool, output_size: 6}
- {type: dropout, probability: 0.5}
- &connected {type: connected, name: classifier.1, outputs: 4096, activation: relu,
              weight_init: {name: uniform}, bias_init: {name: uniform}}
- {type: dropout, probability: 0.5}
- {<<: *connected, name: classifier.4}
- {<<: *connected, name: classifier.6, outputs: classes, activation: linear}
- {type: softmax}
