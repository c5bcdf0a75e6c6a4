# VGG-16 (Simonyan and Zisserman 2014), with torchvision's shapes, initialisation and tensor names.
- &conv {type: convolutional, name: features.0, filters: 64, size: 3, padding: 1, activation: relu,
         weight_init: {name: he_normal, fan: out}}
- {<<: *conv, name: features.2, filters: 64}
- {type: maxpool, size: 2}
- {<<: *conv, name: features.5, filters: 128}
- {<<: *conv, name: features.7, filters: 128}
- {type: maxpool, size: 2}
- {<<: *conv, name: features.10, filters: 256}
- {<<: *conv, name: features.12, filters: 256}
- {<<: *conv, name: features.14, filters: 256}
- {type: maxpool, size: 2}
- {<<: *conv, name: features.17, filters: 512}
- {<<: *conv, name: features.19, filters: 512}
- {<<: *conv, name: features.21, filters: 512}
- {type: maxpool, size: 2}
- {<<: *conv, name: features.24, filters: 512}
- {<<: *conv, name: features.26, filters: 512}
- {<<: *conv, name: features.28, filters: 512}
- {type: maxpool, size: 2}
- {type: avgpool, output_size: 7}
- &connected {type: connected, name: classifier.0, outputs: 4096, activation: relu,
              weight_init: {name: normal, std: 0.01}}
- {type: dropout, probability: 0.5}
- {<<: *connected, name: classifier.3}
- {type: dropout, probability: 0.5}
- {<<: *connected, name: classifier.6, outputs: classes, activation: linear}
- {type: softmax}
