train: images/train
val: images/val
test: images/test
names: [nut, washer, screw]
