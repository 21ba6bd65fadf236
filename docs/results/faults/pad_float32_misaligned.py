# A fault that opvary found.
#
# aten.replication_pad3d.default(self=float32[1, 2, 4, 32, 32], padding=[1, 1, 1, 1, 1, 1])
# crash: the simulator stopped: UndefinedBehavior: noc_cmd_ctrl: read: alignment of src_addr=0x109158 and
#   dst_addr=0x23380 does not match
# Seen on the Blackhole simulator, with ttnn 0.76.0 and ttsim 1.10.0.
#
# Needs only torch and ttnn, and exits non-zero while the fault is there. On a card, run it as it is.
# On the simulator, put ttnn's tt_metal/soc_descriptors/blackhole_140_arch.yaml beside the library as
# soc_descriptor.yaml, and set:
#
#     TT_METAL_SIMULATOR=<folder>/libttsim_bh.so
#     TT_METAL_SLOW_DISPATCH_MODE=1
#     TT_METAL_DISABLE_SFPLOADMACRO=1
#
# If ttnn does not find its compiler, SFPI, set TT_METAL_RUNTIME_ROOT to a ttnn root that has runtime/sfpi.

import base64
import zlib
from statistics import NormalDist

import torch
import ttnn


def draw(count, state, step):
    """PCG64. torch's own random numbers differ between machines."""
    for _ in range(count):
        state = (state * 0x2360ED051FC65DA44385DF649FCCF645 + step) % 2**128
        word, turn = (state >> 64 ^ state) % 2**64, state >> 122
        yield (word >> turn | word << 64 - turn) % 2**64


def levels(count, *seed):
    words = draw(-(-count // 4), *seed)
    return torch.tensor([word >> shift & 65535 for word in words for shift in (0, 16, 32, 48)][:count])


def normal(mean, std, count, *seed):
    half = [round(NormalDist().inv_cdf((level + 0.5) / 65536) * 2**26) / 2**26 for level in range(32768)]
    table = torch.tensor(half + [-value for value in reversed(half)], dtype=torch.float64)
    return mean + std * table[levels(count, *seed)]


def unpack(shape, dtype, text):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)


in_self = normal(0, 1, 8192, 0xbab59889fc01b5596639cf0f03fb0438, 0x4eb818eebad844d174e2445a5101dd91).to(torch.float32).reshape([1, 2, 4, 32, 32])

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.float32, layout=ttnn.ROW_MAJOR_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.to_layout(tt_self, ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.permute(y, [0, 2, 3, 4, 1])
    y2 = ttnn.from_torch(unpack([1, 6936], torch.float64, """
    eNrt2vFr1HH80PFDhgwZcsiQIUMOGTJkyGXL9vW7/F62bNmyy5YtW3bZ8ruvLbts2WXLLlu2bNlly+9ly+5r+/q9/C47ZMiQIYcM
    GTLkkCFDhhwyZMiQQ4YMGVLQw+jzoT/hPr887s2bFy94/3bwjET+f1/tt/xI/B8aGWUzW9jKGA+xjYfZziPs4FHG+Ud4jH+Unfxj
    PM4/zi7+Bk/wN9nNP8GT/K2Q9fcImgia/XX+k86MnHJm5E85M9LjzMifdmbktDMjf8aZkV5nRv6sMyNnnBn5c86M9Dkz8uedGTnr
    zMhfcA4ZSQZNMMvyr/u/6J5Zlhk5555Zlhn5S+6ZZZmRfvfMsszIX3bPLMuMnHfPLMuM/BX3zLIcMjIQNMEsy7/u/6p7Zllm5IJ7
    Zllm5K+5Z5ZlRgbdM8syI3/dPbMsM3LRPbMsM/I33DPLcshIKmiMCaaYZYFlVn/N/03zTDDFLAsss8rIJfNMMMUsCyyzysjfMs8E
    U8yywDKrISNDQWNMMMUsCyyz+mv+b5tngilmWWCZVUYum2eCKWZZYJlVRn7bPBNMMcsCy6yGjAwHjTHBFLMssMzqr/nfMc8EU8yy
    wDKrjFwxzwRTzLLAMquM/B3zTDDFLAsssxoyMhI0xgRTzLLAMqu/5v+ueSaYYpYFllll5Kp5JphilgWWWWXk75lngilmWWCZ1ZCR
    dNAoY4wzwSRTTDPLHAssscwKq6z92v/37WeMcSaYZIppZpljgSWWWWGVtZCRa0GjjDHOBJNMMc0scyywxDIrrLL2a/8/sJ8xxplg
    kimmmWWOBZZYZoVV1kJGRoNGGWOcCSaZYppZ5lhgiWVWWGXt1/5/aD9jjDPBJFNMM8scCyyxzAqrrIWMXA8aZYxxJphkimlmmWOB
    JZZZYZW1X/v/kf2MMc4Ek0wxzSxzLLDEMiusshYykgkaZYxxJphkimlmmWOBJZZZYZW1X/v/sf2MMc4Ek0wxzSxzLLDEMiusshYy
    ciNolDHGmWCSKaaZZY4FllhmhVXWfu3/J/YzxjgTTDLFNLPMscASy6ywylrIyFjQKGOMM8EkU0wzyxwLLLHMCqus/dr/T+1njHEm
    mGSKaWaZY4EllllhlbWQkZtBo4wxzgSTTDHNLHMssMQyK6yy9mv/P7OfMcaZYJIppplljgWWWGaFVdZC/u8/+AEbGWULY2xnnF1M
    sJdJDjDFYaaZYZYTzDHPAosscZ5lLrHCVVa5wRq3Q0b+edBGRtnCGNsZZxcT7GWSA0xxmGlmmOUEc8yzwCJLnGeZS6xwlVVusMbt
    kJFbQRsZZQtjbGecXUywl0kOMMVhpplhlhPMMc8CiyxxnmUuscJVVrnBGrdDRv5F0EZG2cIY2xlnFxPsZZIDTHGYaWaY5QRzzLPA
    IkucZ5lLrHCVVW6wxu2QkfGgjYyyhTG2M84uJtjLJAeY4jDTzDDLCeaYZ4FFljjPMpdY4Sqr3GCN2yEj/zJoI6NsYYztjLOLCfYy
    yQGmOMw0M8xygjnmWWCRJc6zzCVWuMoqN1jjdsjI7aCNjLKFMbYzzi4m2MskB5jiMNPMMMsJ5phngUWWOM8yl1jhKqvcYI3bISP/
    Kmgjo2xhjO2Ms4sJ9jLJAaY4zDQzzHKCOeZZYJElzrPMJVa4yio3WON2yMhE0EZG2cIY2xlnFxPsZZIDTHGYaWaY5QRzzLPAIkuc
    Z5lLrHCVVW6wxu2QkX8dtJFRtjDGdsbZxQR7meQAUxxmmhlmOcEc8yywyBLnWeYSK1xllRuscTtk5E7QRkbZwhjbGWcXE+xlkgNM
    cZhpZpjlBHPMs8AiS5xnmUuscJVVbrDG7ZCRfxO0kVG2MMZ2xtnFBHuZ5ABTHGaaGWY5wRzzLLDIEudZ5hIrXGWVG6xxO2RkMmgj
    o2xhjO2Ms4sJ9jLJAaY4zDQzzHKCOeZZYJElzrPMJVa4yio3WON2yMi/DdrIKFsYYzvj7GKCvUxygCkOM80Ms5xgjnkWWGSJ8yxz
    iRWussoN1rgdMnI3aCOjbGGM7Yyziwn2MskBpjjMNDPMcoI55llgkSXOs8wlVrjKKjdY43bIyL8L2sgoWxhjO+PsYoK9THKAKQ4z
    zQyznGCOeRZYZInzLHOJFa6yyg3WuB2y/h6h9wh/9T6o/h7/r/U+KGC9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa
    74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa
    72GC1t8j9B65oA1sZBOjbGYLWxljG9vZwTg72cVuJtjDXvYxyX4OcJApDnGYI0xzlBmOhay/R9BsyHFOcJI5TjHPaRY4wyJnWeIc
    57nAMhe5xGVWuMJVrrHKdW5wkzVucZs7ISP/PmgDG9nEKJvZwlbG2MZ2djDOTnaxmwn2sJd9TLKfAxxkikMc5gjTHGWGYyGzIcc5
    wUnmOMU8p1ngDIucZYlznOcCy1zkEpdZ4QpXucYq17nBTda4xW3uhIzcC9rARjYxyma2sJUxtrGdHYyzk13sZoI97GUfk+znAAeZ
    4hCHOcI0R5nhWMhsyHFOcJI5TjHPaRY4wyJnWeIc57nAMhe5xGVWuMJVrrHKdW5wkzVucZs7ISP/IWgDG9nEKJvZwlbG2MZ2djDO
    Tnaxmwn2sJd9TLKfAxxkikMc5gjTHGWGYyGzIcc5wUnmOMU8p1ngDIucZYlznOcCy1zkEpdZ4QpXucYq17nBTda4xW3uhIxMBW1g
    I5sYZTNb2MoY29jODsbZyS52M8Ee9rKPSfZzgINMcYjDHGGao8xwLGQ25DgnOMkcp5jnNAucYZGzLHGO81xgmYtc4jIrXOEq11jl
    Oje4yRq3uM2dkJH/GLSBjWxilM1sYStjbGM7OxhnJ7vYzQR72Ms+JtnPAQ4yxSEOc4RpjjLDsZDZkOOc4CRznGKe0yxwhkXOssQ5
    znOBZS5yicuscIWrXGOV69zgJmvc4jZ3QkbuB21gI5sYZTNb2MoY29jODsbZyS52M8Ee9rKPSfZzgINMcYjDHGGao8xwLGQ25Dgn
    OMkcp5jnNAucYZGzLHGO81xgmYtc4jIrXOEq11jlOje4yRq3uM2dkJHfDdrARjYxyma2sJUxtrGdHYyzk13sZoI97GUfk+znAAeZ
    4hCHOcI0R5nhWMhsyHFOcJI5TjHPaRY4wyJnWeIc57nAMhe5xGVWuMJVrrHKdW5wkzVucZs7ISP5oA1sZBOjbGYLWxljG9vZwTg7
    2cVuJtjDXvYxyX4OcJApDnGYI0xzlBmOhcyGHOcEJ5njFPOcZoEzLHKWJc5xngssc5FLXGaFK1zlGqtc5wY3WeMWt7kTMvKfgjaw
    kU2MspktbGWMbWxnB+PsZBe7mWAPe9nHJPs5wEGmOMRhjjDNUWY4FjIbcpwTnGSOU8xzmgXOsMhZljjHeS6wzEUucZkVrnCVa6xy
    nRvcZI1b3OZOyMiDoA1sZBOjbGYLWxljG9vZwTg72cVuJtjDXvYxyX4OcJApDnGYI0xzlBmOhcyGHOcEJ5njFPOcZoEzLHKWJc5x
    ngssc5FLXGaFK1zlGqtc5wY3WeMWt7kTMvKfgzawkU2MspktbGWMbWxnB+PsZBe7mWAPe9nHJPs5wEGmOMRhjjDNUWY4FjIbcpwT
    nGSOU8xzmgXOsMhZljjHeS6wzEUucZkVrnCVa6xynRvcZI1b3OZOyMh00AY2solRNrOFrYyxje3sYJyd7GI3E+xhL/uYZD8HOMgU
    hzjMEaY5ygzHQmZDjnOCk8xxinlOs8AZFjnLEuc4zwWWucglLrPCFa5yjVWuc4ObrHGL29wJGfkvQRvYyCZG2cwWtjLGNrazg3F2
    sovdTLCHvexjkv0c4CBTHOIwR5jmKDMcC5kNOc4JTjLHKeY5zQJnWOQsS5zjPBdY5iKXuMwKV7jKNVa5zg1ussYtbnMnZORh0AY2
    solRNrOFrYyxje3sYJyd7GI3E+xhL/uYZD8HOMgUhzjMEaY5ygzHQmZDjnOCk8xxinlOs8AZFjnLEuc4zwWWucglLrPCFa5yjVWu
    c4ObrHGL29wJGfmvQRvYyCZG2cwWtjLGNrazg3F2sovdTLCHvexjkv0c4CBTHOIwR5jmKDMcC5kNOc4JTjLHKeY5zQJnWOQsS5zj
    PBdY5iKXuMwKV7jKNVa5zg1ussYtbnMnZP09gkYKQXexgbvZyD1s4l5GuY/N3M8WHmArDzLGQ2zjYbbzCDt4lHEeYyePs4sn2M2T
    IevvETQR8hR7eJq9PMM+nmWS59jP8xzgBQ7yIlO8xCFe5jCvcIRXmeY1jvI6M7zBMd4MmQ15i+O8zQne4STvMsd7nOJ95vmA03zI
    Ah9xho9Z5BPO8ilLfMY5Puc8X3CBL0OWQ77iIl9ziW+4zLes8B1X+J6r/MA1fmSVn7jOz9zgF27yK2v8xi1+5zZ/cIc/Q0Z+L+gu
    NnA3G7mHTdzLKPexmfvZwgNs5UHGeIhtPMx2HmEHjzLOY+zkcXbxBLt5MmQi5Cn28DR7eYZ9PMskz7Gf5znACxzkRaZ4iUO8zGFe
    4QivMs1rHOV1ZniDY7wZMhvyFsd5mxO8w0neZY73OMX7zPMBp/mQBT7iDB+zyCec5VOW+IxzfM55vuACX4Ysh3zFRb7mEt9wmW9Z
    4Tuu8D1X+YFr/MgqP3Gdn7nBL9zkV9b4jVv8zm3+4A5/how8CrqLDdzNRu5hE/cyyn1s5n628ABbeZAxHmIbD7OdR9jBo4zzGDt5
    nF08wW6eDJkIeYo9PM1enmEfzzLJc+zneQ7wAgd5kSle4hAvc5hXOMKrTPMaR3mdGd7gGG+GzIa8xXHe5gTvcJJ3meM9TvE+83zA
    aT5kgY84w8cs8gln+ZQlPuMcn3OeL7jAlyHLIV9xka+5xDdc5ltW+I4rfM9VfuAaP7LKT1znZ27wCzf5lTV+4xa/c5s/uMOfISP/
    LeguNnA3G7mHTdzLKPexmfvZwgNs5UHGeIhtPMx2HmEHjzLOY+zkcXbxBLt5MmQi5Cn28DR7eYZ9PMskz7Gf5znACxzkRaZ4iUO8
    zGFe4QivMs1rHOV1ZniDY7wZMhvyFsd5mxO8w0neZY73OMX7zPMBp/mQBT7iDB+zyCec5VOW+IxzfM55vuACX4Ysh3zFRb7mEt9w
    mW9Z4Tuu8D1X+YFr/MgqP3Gdn7nBL9zkV9b4jVv8zm3+4A5/hozMBN3FBu5mI/ewiXsZ5T42cz9beICtPMgYD7GNh9nOI+zgUcZ5
    jJ08zi6eYDdPhkyEPMUenmYvz7CPZ5nkOfbzPAd4gYO8yBQvcYiXOcwrHOFVpnmNo7zODG9wjDdDZkPe4jhvc4J3OMm7zPEep3if
    eT7gNB+ywEec4WMW+YSzfMoSn3GOzznPF1zgy5DlkK+4yNdc4hsu8y0rfMcVvucqP3CNH1nlJ67zMzf4hZv8yhq/cYvfuc0f3OHP
    kJHfD7qLDdzNRu5hE/cyyn1s5n628ABbeZAxHmIbD7OdR9jBo4zzGDt5nF08wW6eDJkIeYo9PM1enmEfzzLJc+zneQ7wAgd5kSle
    4hAvc5hXOMKrTPMaR3mdGd7gGG+GzIa8xXHe5gTvcJJ3meM9TvE+83zAaT5kgY84w8cs8gln+ZQlPuMcn3OeL7jAlyHLIV9xka+5
    xDdc5ltW+I4rfM9VfuAaP7LKT1znZ27wCzf5lTV+4xa/c5s/uMOfISOPg+5iA3ezkXvYxL2Mch+buZ8tPMBWHmSMh9jGw2znEXbw
    KOM8xk4eZxdPsJsnQyZCnmIPT7OXZ9jHs0zyHPt5ngO8wEFeZIqXOMTLHOYVjvAq07zGUV5nhjc4xpshsyFvcZy3OcE7nORd5niP
    U7zPPB9wmg9Z4CPO8DGLfMJZPmWJzzjH55znCy7wZchyyFdc5Gsu8Q2X+ZYVvuMK33OVH7jGj6zyE9f5mRv8wk1+ZY3fuMXv3OYP
    7vBnyMgfBN3FBu5mI/ewiXsZ5T42cz9beICtPMgYD7GNh9nOI+zgUcZ5jJ08zi6eYDdPhkyEPMUenmYvz7CPZ5nkOfbzPAd4gYO8
    yBQvcYiXOcwrHOFVpnmNo7zODG9wjDdDZkPe4jhvc4J3OMm7zPEep3ifeT7gNB+ywEec4WMW+YSzfMoSn3GOzznPF1zgy5DlkK+4
    yNdc4hsu8y0rfMcVvucqP3CNH1nlJ67zMzf4hZv8yhq/cYvfuc0f3OHPkPX3CBopBt3FBu5mI/ewiXsZ5T42cz9beICtPMgYD7GN
    h9nOI+zgUcZ5jJ08zi6eYDdPhqy/R9BEyFPs4Wn28gz7eJZJnmM/z3OAFzjIi0zxEod4mcO8whFeZZrXOMrrzPAGx3gzZDbkLY7z
    Nid4h5O8yxzvcYr3mecDTvMhC3zEGT5mkU84y6cs8Rnn+JzzfMEFvgxZDvmKi3zNJb7hMt+ywndc4Xuu8gPX+JFVfuI6P3ODX7jJ
    r6zxG7f4ndv8wR3+DBn570F3sYG72cg9bOJeRrmPzdzPFh5gKw8yxkNs42G28wg7eJRxHmMnj7OLJ9jNkyETIU+xh6fZyzPs41km
    eY79PM8BXuAgLzLFSxziZQ7zCkd4lWle4yivM8MbHOPNkNmQtzjO25zgHU7yLnO8xyneZ54POM2HLPARZ/iYRT7hLJ+yxGec43PO
    8wUX+DJkOeQrLvI1l/iGy3zLCt9xhe+5yg9c40dW+Ynr/MwNfuEmv7LGb9zid27zB3f4M2TkSdBdbOBuNnIPm7iXUe5jM/ezhQfY
    yoOM8RDbeJjtPMIOHmWcx9jJ4+ziCXbzZMhEyFPs4Wn28gz7eJZJnmM/z3OAFzjIi0zxEod4mcO8whFeZZrXOMrrzPAGx3gzZDbk
    LY7zNid4h5O8yxzvcYr3mecDTvMhC3zEGT5mkU84y6cs8Rnn+JzzfMEFvgxZDvmKi3zNJb7hMt+ywndc4Xuu8gPX+JFVfuI6P3OD
    X7jJr6zxG7f4ndv8wR3+DBn5w6C72MDdbOQeNnEvo9zHZu5nCw+wlQcZ4yG28TDbeYQdPMo4j7GTx9nFE+zmyZCJkKfYw9Ps5Rn2
    8SyTPMd+nucAL3CQF5niJQ7xMod5hSO8yjSvcZTXmeENjvFmyGzIWxznbU7wDid5lzne4xTvM88HnOZDFviIM3zMIp9wlk9Z4jPO
    8Tnn+YILfBmyHPIVF/maS3zDZb5lhe+4wvdc5Qeu8SOr/MR1fuYGv3CTX1njN27xO7f5gzv8GTIyG3QXG7ibjdzDJu5llPvYzP1s
    4QG28iBjPMQ2HmY7j7CDRxnnMXbyOLt4gt08GTIR8hR7eJq9PMM+nmWS59jP8xzgBQ7yIlO8xCFe5jCvcIRXmeY1jvI6M7zBMd4M
    mQ15i+O8zQne4STvMsd7nOJ95vmA03zIAh9xho9Z5BPO8ilLfMY5Puc8X3CBL0OWQ77iIl9ziW+4zLes8B1X+J6r/MA1fmSVn7jO
    z9zgF27yK2v8xi1+5zZ/cIc/Q0b+R9BdbOBuNnIPm7iXUe5jM/ezhQfYyoOM8RDbeJjtPMIOHmWcx9jJ4+ziCXbzZMhEyFPs4Wn2
    8gz7eJZJnmM/z3OAFzjIi0zxEod4mcO8whFeZZrXOMrrzPAGx3gzZDbkLY7zNid4h5O8yxzvcYr3mecDTvMhC3zEGT5mkU84y6cs
    8Rnn+JzzfMEFvgxZDvmKi3zNJb7hMt+ywndc4Xuu8gPX+JFVfuI6P3ODX7jJr6zxG7f4ndv8wR3+DBl5GnQXG7ibjdzDJu5llPvY
    zP1s4QG28iBjPMQ2HmY7j7CDRxnnMXbyOLt4gt08GTIR8hR7eJq9PMM+nmWS59jP8xzgBQ7yIlO8xCFe5jCvcIRXmeY1jvI6M7zB
    Md4MmQ15i+O8zQne4STvMsd7nOJ95vmA03zIAh9xho9Z5BPO8ilLfMY5Puc8X3CBL0OWQ77iIl9ziW+4zLes8B1X+J6r/MA1fmSV
    n7jOz9zgF27yK2v8xi1+5zZ/cIc/Q0b+Z9BdbOBuNnIPm7iXUe5jM/ezhQfYyoOM8RDbeJjtPMIOHmWcx9jJ4+ziCXbzZMhEyFPs
    4Wn28gz7eJZJnmM/z3OAFzjIi0zxEod4mcO8whFeZZrXOMrrzPAGx3gzZDbkLY7zNid4h5O8yxzvcYr3mecDTvMhC3zEGT5mkU84
    y6cs8Rnn+JzzfMEFvgxZDvmKi3zNJb7hMt+ywndc4Xuu8gPX+JFVfuI6P3ODX7jJr6zxG7f4ndv8wR3+DFl/j6D1HiZo/T2C1vug
    oPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vug
    oPU+KGi9Dwpa74OC1vugoPU+KGi9Dwpa74OC1vugoPU+KGi9hwlaf4//6/8CG7No6A=="""), dtype=ttnn.uint32, layout=ttnn.ROW_MAJOR_LAYOUT, device=device)
    y2 = ttnn.to_layout(y2, ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.to_layout(y, ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.reshape(y, [1, 4096, 2])
    y2 = ttnn.reshape(y2, [1, 6936, 1])
    y2 = ttnn.expand(y2, [1, 6936, 2])
    ttnn.gather(y, 1, y2)
    ttnn.synchronize_device(device)
finally:
    ttnn.close_device(device)

print("The fault did not show.")
