// SiLU of a depthwise convolution along each node's own path. One thread per channel and node.
//
//   x, y [nodes, CHANNELS]    history [KERNEL_SIZE - 1, CHANNELS]    weight [CHANNELS, KERNEL_SIZE]
//   trail: the history and then x, of which the next history is a part

const int channel = int(thread_position_in_grid.x);
const int node = int(thread_position_in_grid.y);

if (node == 0) {
  for (int at = 0; at < KERNEL_SIZE - 1; at++) {
    trail[at * CHANNELS + channel] = history[at * CHANNELS + channel];
  }
}
trail[(KERNEL_SIZE - 1 + node) * CHANNELS + channel] = x[node * CHANNELS + channel];

// The last weight is the node's own. The others climb to the root, and then go back through history.
float sum = BIASED ? static_cast<float>(bias[channel]) : 0.0f;
int ancestor = node;
int recent = KERNEL_SIZE - 1;
for (int at = KERNEL_SIZE - 1; at >= 0; at--) {
  float value;
  if (ancestor >= 0) {
    value = static_cast<float>(x[ancestor * CHANNELS + channel]);
    ancestor = parents[ancestor];
  } else {
    recent--;
    value = static_cast<float>(history[recent * CHANNELS + channel]);
  }
  sum += value * static_cast<float>(weight[channel * KERNEL_SIZE + at]);
}
y[node * CHANNELS + channel] = static_cast<T>(sum / (1.0f + metal::precise::exp(-sum)));
