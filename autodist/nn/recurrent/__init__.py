"""Recurrent layers and their cells. The batch stays cut, and a step sends nothing."""

from autodist.nn.recurrent.cells import GRUCell, LSTMCell, RNNCell, RNNCellBase
from autodist.nn.recurrent.stacks import GRU, LSTM, RNN, RNNBase

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]
